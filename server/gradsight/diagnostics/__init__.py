"""What rules are made of: `Rule`, faults and the facts in them, findings, certainty and timelines."""
