"""Adding and removing passkeys, and recovering an account that has lost them.

Start at `enrolment.py`. The rule for when a passkey is needed is in `accounts/step_up.py`.
"""
