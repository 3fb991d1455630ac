"""What waits for an answer, and the policy that can give one."""
