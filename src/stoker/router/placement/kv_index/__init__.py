"""Which workers hold which token blocks, and on which tiers. No I/O."""
