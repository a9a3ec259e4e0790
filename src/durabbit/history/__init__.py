"""Plain data and its stored format: events, payloads and failures."""
