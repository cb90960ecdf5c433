"""The load generator and the fleet simulator."""
