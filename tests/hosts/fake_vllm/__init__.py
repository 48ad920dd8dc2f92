"""A stand-in for vLLM, so that the adapter's logic runs with no vLLM installed. tests_hosts/ has the live tests.

A request goes through front_end.py to scheduler.py, whose steps runner_v1.py or runner_v2.py turns into tokens with
the help of stages.py. api.py has the types that a plug-in sees, and install.py gives all of it vLLM's module names.
"""
