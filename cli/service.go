package cli

func (a *app) serviceCommands() []*command { return nil }
