"""From raw files to the micro-batches of one rank."""
