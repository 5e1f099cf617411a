"""`--balance-roles`: gives each worker the role in which the fleet best meets its objectives."""
