"""Running a bundle: one Policy class over one small runner per target."""
