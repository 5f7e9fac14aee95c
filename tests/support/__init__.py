"""What the tests share: the daemon under test and a vhost-user front end."""
