"""Designs of about 100 steps, so that 660 steps meet each kind, and end in the middle of one."""


def settings(env):
    return {
        "fixed_designs": [[0.9] * 6, [1.5] * 6] if "Cheetah" in env else [[0, 1], [0.5, 0.5]],
        "fixed_episodes": 4,
        "further_designs": None,
        "further_episodes": 6,
        "population_episodes": 1,
        "population_updates": 2,
        "population_delay": 1,
        "population_buffer_size": 400,
        "search_states": 4,
        "swarm": {"particles": 6, "rounds": 2},
    }
