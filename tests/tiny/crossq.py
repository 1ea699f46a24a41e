def settings(env):
    return {"policy": {"critic_hidden_sizes": (16,), "renorm_warm_up": 20}}
