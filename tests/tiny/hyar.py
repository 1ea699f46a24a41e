def settings(env):
    return {
        "vae_warmup_updates": 6,
        "vae_batch_size": 16,
        "vae_episodes": 1,
        "vae_pause_episodes": 2,
        "bounds_samples": 50,
        "noise_env_steps": 400,
        "vae": {"hidden_sizes": (16,)},
    }
