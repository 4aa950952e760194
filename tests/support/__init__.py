"""What the tests share: oracles, the tolerance rule, builders of calls, and models."""
