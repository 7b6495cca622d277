"""Model families: for each, the network, its weight names and its processing."""
