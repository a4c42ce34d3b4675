"""All five families at work on one generated scene. docs/demo.md tells the story."""
