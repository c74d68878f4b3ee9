"""What a controller and a worker both know of the signals that stop them."""

ECHO_SECONDS = 0.25  # launchers such as `timeout` pass on a signal that their whole group got, so it arrives twice
