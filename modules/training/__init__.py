"""Packing, scoring, gradients, optimiser steps, checkpoints and ranks."""
