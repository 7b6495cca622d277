"""Running models: binding kernels, capturing graphs, sampling."""
