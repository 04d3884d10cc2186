"""Everything that the privacy guarantee rests on. A plan ties the parts together; `modes/` has one for each mode."""
