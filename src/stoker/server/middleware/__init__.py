"""What every request passes before its route. `app.add_middleware` gives the order."""
