"""Finding a project's files, and reading scripts, notebooks and launch files."""
