def settings(env):
    rnd = {"hidden_sizes": (8,), "embedding_size": 4, "learning_rate": 0.01}
    return {"bonus_env_steps": 5_000, "rnd": rnd}
