"""What both halves share: findings, events, observations, rules and library facts."""
