"""Which faults a campaign draws: the populations, their strata, and the seeded order of the draws."""
