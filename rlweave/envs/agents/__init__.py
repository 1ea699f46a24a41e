"""Several agents: PettingZoo's parallel environments, with a row for each agent."""
