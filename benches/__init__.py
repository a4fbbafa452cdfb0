"""berth beside TorchServe, on the same models in the same run."""
