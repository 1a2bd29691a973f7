package cli

func (a *app) databaseCommands() []*command { return nil }
