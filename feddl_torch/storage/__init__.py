"""Run folders. `docs/run-folders.md` gives their format, which every later version must open."""
