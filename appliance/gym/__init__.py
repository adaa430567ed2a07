"""From a user's own repository to tasks, demonstrations and skills."""
