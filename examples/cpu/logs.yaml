# Applied after ../logs.yaml where there is no GPU.
model: {base_model: HuggingFaceTB/SmolLM2-135M-Instruct, quantization: none}
