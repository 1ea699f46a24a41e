"""Several agents: PettingZoo's environments, with a row for each agent."""
