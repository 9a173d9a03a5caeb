"""Types that every package shares: records, requests, settings and errors."""
