"""What watches steps and changes no token: telemetry and explain."""
