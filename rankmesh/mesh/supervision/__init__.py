"""How a rank that dies or hangs is noticed: it reports a pulse, its host watches it, and the relay judges."""
