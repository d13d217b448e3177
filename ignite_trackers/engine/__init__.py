"""What we keep on an Ignite engine: its context, timers and reducer, `LoopEngine` and `record_loss`."""
