# Does DAgger beat SFT with as many labels, and about as many steps? It needs the babyai extra.
configs: [configs/babyai_tiny.yaml]
options: {trainer.check_val_every_n_epoch: 1000}
grid:
  method:
    SFT: {data.demos: 24, trainer.max_epochs: 10}
    DAgger:
      phases.dagger_epochs: 8
      trainer.max_epochs: 18
      data.episodes_per_epoch: 1
      data.dagger_replays: 19
      model.dagger_lr: 2.0e-3
seeds: [0, 1, 2]
tests:
  test: {}
