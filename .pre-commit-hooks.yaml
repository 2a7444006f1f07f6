- id: gradsight
  name: gradsight
  description: Find faults around loss.backward() without running the code
  entry: gradsight check --force-exclude
  language: python
  types_or: [python, jupyter]
  # One run sees what each file reveals in the others, and spreads over the cores itself.
  require_serial: true
  minimum_pre_commit_version: "2.9.2"
