def settings(env):
    return {
        "failure": "rlweave.envs.failures:terminated",
        "holdout_period": 3,
        "shield_updates": 2,
        "shield_batch_size": 16,
        # An untrained critic says 0.5, so with this threshold even a short run has overrides.
        "shield": {"hidden_sizes": (16,), "threshold": 0.5},
    }
