def settings(env):
    return {
        "vae_warmup_updates": 6,
        "vae_updates": 2,
        "vae_batch_size": 16,
        "vae_period": 2,
        "bounds_samples": 50,
        "vae": {"hidden_sizes": (16,)},
    }
