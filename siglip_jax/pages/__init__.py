"""What the HTML reports share: the page, and its charts. They need no network and no scripts."""
