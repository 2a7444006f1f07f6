"""What rules are made of: findings, certainty and timelines."""
