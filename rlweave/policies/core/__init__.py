"""What every algorithm builds on: learners, policies, optimisers, loading and export."""
