"""The live path: from CUPTI and NVML to the model."""
