"""What tells the outside how sessions fare. All of it follows their events, and is off unless configured."""
