"""Memory and step time of a configuration, and the search for the best topology. No torch, no device."""
