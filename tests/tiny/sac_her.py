def settings(env):
    # With a wide goal, even a short run has episodes that terminate.
    return {"n_step": 1, "env_kwargs": {"radius": 0.3}}
