"""Every reader of an older stored format. The rest of the package knows only today's."""
