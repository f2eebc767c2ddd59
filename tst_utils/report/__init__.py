"""Tables, figures and pages, drawn from evaluations."""
