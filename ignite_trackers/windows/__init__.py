"""From a step's output to a finished window: the parser, the statistics and the pipeline."""
