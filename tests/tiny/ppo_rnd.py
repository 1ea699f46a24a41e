def settings(env):
    return {"rnd": {"hidden_sizes": (8,), "embedding_size": 4, "learning_rate": 0.01}}
