"""How numbers combine: spans, windows, smoothing and the exchange between ranks."""
