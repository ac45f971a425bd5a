"""`explain`, and the report as text, HTML, JSON and DOT."""
