"""Speed and growth measurements. See docs/performance.md."""
