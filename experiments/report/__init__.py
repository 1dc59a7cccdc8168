"""The terminal, the page, figures and all wording. They read results, and never train."""
